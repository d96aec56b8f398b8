"""An example plugin for sb3_softrl."""
