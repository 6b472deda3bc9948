"""The lowerings of quantised operators. Importing this package registers them."""
