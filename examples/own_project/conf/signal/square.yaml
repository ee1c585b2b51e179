# A wave with steep edges
frequency: 2.0
sharpness: 8.0
