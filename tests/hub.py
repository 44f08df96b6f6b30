"""Published files, from the Hugging Face hub or its cache."""

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError

from tests.clients import lacking

MINILM = "Xenova/all-MiniLM-L6-v2"


def fetch(name, repository=MINILM):
    if isinstance(cached := try_to_load_from_cache(repository, name), str):
        return cached
    try:
        get_hf_file_metadata(hf_hub_url(repository, name), timeout=60)  # one try, where a download makes several
    except HfHubHTTPError:
        raise
    except Exception as error:  # its type is that of whichever HTTP library the hub's client uses
        lacking(f"{name} is not cached, and the hub cannot be reached ({error})")
    return hf_hub_download(repository, name)
