"""`ddp doctor`: what each rank finds, the links between hosts, and what follows from both."""
