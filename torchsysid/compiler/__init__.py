"""From a torch function to machine code over lanes. Nothing here knows of differential equations."""
