"""From fused core values to steps: what shares a kernel, and how each tensor lies in memory."""
