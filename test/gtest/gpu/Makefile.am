## Device memory, on the software CUDA driver.
