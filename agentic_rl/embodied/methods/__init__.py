"""How a trainer rank learns from transitions."""
