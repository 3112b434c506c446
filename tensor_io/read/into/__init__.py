"""Loads a checkpoint into the user's own state. Start at `filling.load_into`, which has the steps in their order.

The template is what the user gives as `into`, and a target is one of its arrays.

| module | answers |
|---|---|
| `stored` | what the checkpoint has at a place of the template, and whether `names=` selects it |
| `match` | which tensor goes to which target, what does not fit, and how the result is made. `outcome` has the types |
| `walk` | which rule applies at each place: that for a container, an object, a plain value or an array |
| `arrays` | whether one array fits its tensor, and how it is filled |
| `patterns` | what a template lends to a state that is taken as it is stored |
| `sources` | which stored tensor is each of an optimizer's parameters |
| `ties` | whether targets that share memory are stored with the same values |
| `advice` | which options would fit better |
| `first_pass` | whether filling the targets would fail, found out before any changes |
"""
