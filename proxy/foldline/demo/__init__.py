"""`foldline demo`: an agent fixes a bug against the simulator, first alone and then through the real proxy.

agent           runs the task twice and prints the report
scripted_model  the model's fixed moves
workspace       the project, in memory, and the agent's tools
"""
