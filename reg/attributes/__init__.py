"""The four attributes of a reply: tagging them, and planning them before the reply exists."""
