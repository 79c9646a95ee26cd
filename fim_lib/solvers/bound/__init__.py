"""Values that no allocation can exceed (see docs/bounds.md)."""
