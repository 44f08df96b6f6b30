"""Who holds which memory, under which limit, and how sessions take it from each other."""
