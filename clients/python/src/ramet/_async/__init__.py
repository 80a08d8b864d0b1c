"""The asyncio client. The blocking one is generated from it, by codegen/sync.py."""
