_target_: research.Ranking
