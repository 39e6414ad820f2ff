"""How `ddp watch` follows ranks that keep no journal."""
