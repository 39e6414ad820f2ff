"""What the kernel and py-spy say about a process or a host."""
