"""Triton kernels for Whisper inference on a GPU. Importing any of these modules needs Triton."""
