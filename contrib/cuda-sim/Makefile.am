## The software CUDA driver.
