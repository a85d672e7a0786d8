image: good
