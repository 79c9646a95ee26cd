title: The title of your paper
authors: [Your name]
cost: under a minute
draws: 16  # for each point of a curve; a paper needs a few hundred
seeds: [0, 1, 2]
system: {}  # changes to Table I, such as {ris_elements: 16}
