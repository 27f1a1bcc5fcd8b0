"""From a request, with facts about the data, the model and the machine, to a frozen plan."""
