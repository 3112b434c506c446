"""From a path or a URL to a `Location`: the registry of backends, their options, and work on a URL's text."""
