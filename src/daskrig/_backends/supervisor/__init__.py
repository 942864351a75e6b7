"""Keep the wanted number of workers running, wherever daskrig starts them."""
