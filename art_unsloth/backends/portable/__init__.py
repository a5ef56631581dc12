"""Transformers, PEFT and bitsandbytes, on a CPU or any GPU."""
