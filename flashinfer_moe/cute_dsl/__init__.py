"""FlashInfer's import path `cute_dsl`."""
