"""Works out which steps a run has, in which order, and which is its latest.

**The order.** A run is a directory of numbered checkpoints, in the order of their commits. Three sources give that
order, and each counts only where those before it say nothing:

1. The `sequence` in a step's record, which rises with each commit into the run.
2. The list in the `checkpoint` file. It places TensorFlow's steps, copies, and steps whose record is damaged.
3. The step's number. Another format of a step counts as its copy, and comes just before it.

The file is written after a commit, so a crash leaves it behind, and it never overrules a sequence.

**The latest step** is the last in that order, unless a person has edited the file to name another. If the run shows
that it got further than that step, a later one is lost: a manager warns of it, and a load of the directory refuses.

`scanning` finds the steps, `ordering` and `latest` apply the two rules, and `sequencing` and `pointer` write the first
two sources. `joining` does that for a save that no manager makes.
"""
