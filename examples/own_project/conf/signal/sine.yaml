# A smooth wave
frequency: 2.0
sharpness: 0.01
