"""FedAvg and FedProx with any `Algorithm`: one client step and one server step, run by an engine.

plans     draws a round's clients and their batches
client    one client's steps and its report, as the papers have them
blocks    trains several clients in turn and sums their reports
server    averages, and applies the server's optimiser
engines/  decides where the blocks run
loop      repeats that, round after round
"""
