"""The first stage: passes on Dynamo's graph, whose nodes are the calls that the model makes."""
