_target_: research.Nodes
