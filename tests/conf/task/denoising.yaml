_target_: research.denoising
