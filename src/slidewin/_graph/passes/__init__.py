"""The passes over a network. `order` lists them."""
