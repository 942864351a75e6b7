"""`daskrig doctor`: start one real worker, and explain how far it got."""
