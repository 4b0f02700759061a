"""What differs between devices, and every patch to a third-party library."""
