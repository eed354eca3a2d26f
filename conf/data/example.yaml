_target_: project.data.Spirals
size: 2000 # training points
arms: 3 # classes
noise: 0.03 # the standard deviation around each arm
batch_size: 64 # of all processes together
