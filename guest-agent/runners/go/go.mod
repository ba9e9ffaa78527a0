module oncevm

go 1.24
