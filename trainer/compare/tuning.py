"""The search for one candidate's best values, on a grid that widens until the best lies inside it."""

import math
from dataclasses import dataclass, field

Point = tuple[int, ...]  # for each tuned key, how often its starting value is doubled


@dataclass
class Tuning:
    """Says which points to try next, from the costs so far. Lower is better, and a failed run costs infinity."""

    keys: list[str]
    budget: int
    costs: dict[Point, float] = field(default_factory=dict)
    impossible: set[Point] = field(default_factory=set)  # they bound the grid, and take nothing from the budget

    @property
    def start(self) -> Point:
        return (0,) * len(self.keys)

    @property
    def best(self) -> Point:
        """Returns the point of the lowest cost, and of equal ones the first that was tried."""
        return min(self.costs, key=self.costs.__getitem__, default=self.start)

    @property
    def edges(self) -> list[str]:
        """Returns the keys along which the best point still lacks a worse neighbour."""
        return [key for axis, key in enumerate(self.keys) if self._untried_neighbours(axis)]

    def next_points(self) -> list[Point]:
        """Returns points that can run side by side, all along one key, or none if the search is over."""
        if not self.edges:
            return []
        points = self._untried_neighbours(self.keys.index(self.edges[0]))
        if not self.costs:
            points.insert(0, self.start)
        elif self.costs[self.best] == math.inf:  # all have diverged, which a higher value will not cure
            points = points[-1:]
        return points[: self.budget - len(self.costs)]

    def _untried_neighbours(self, axis: int) -> list[Point]:
        """Looks up and then down from the best point, past those that merely tie with it."""
        best, found = self.best, []
        for step in (1, -1):
            point = best
            while point == best or (point in self.costs and self.costs[point] == self.costs[best]):
                point = (*point[:axis], point[axis] + step, *point[axis + 1 :])
            if point not in self.costs and point not in self.impossible:
                found.append(point)
        return found
