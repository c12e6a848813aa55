"""LoRAs that count by position: their files, and adding them to a network's layers."""
