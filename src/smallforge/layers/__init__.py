"""What architectures share. These modules import only torch and each other."""
