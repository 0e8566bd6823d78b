"""Business rules, and other code that is mostly tests."""

import numpy as np

from tests.frontend.flow.programs.catalogue import program

BRACKETS = [(10_000, 0.1), (40_000, 0.2), (90_000, 0.3), (float("inf"), 0.45)]
DISCOUNTS = {1: 0.05, 2: 0.1, 3: 0.2}


def tax_on(income):
    if income <= 0:
        return 0.0
    owed, floor = 0.0, 0
    for ceiling, rate in BRACKETS:
        if income <= ceiling:
            return owed + (income - floor) * rate
        owed += (ceiling - floor) * rate
        floor = ceiling
    return owed


@program(lambda rng, n: (rng.uniform(-5000, 150_000, n),), 1000)
def progressive_tax(incomes):
    return np.array([tax_on(income) for income in incomes])


def decide(score, debt, income):
    if income <= 0:
        raise ValueError(f"income must be positive, not {income:.2f}")
    if score < 500 or debt / income > 0.6:
        return 0
    elif 500 <= score < 650:
        return 1 if debt < 10_000 else 0
    else:
        return 2


@program(
    lambda rng, n: (
        {
            "score": rng.integers(300, 850, n),
            "debt": rng.uniform(0, 4e4, n),
            "income": rng.uniform(1e4, 9e4, n),
        },
    ),
    1000,
)
def loan_decisions(applicants):
    decisions = np.empty(len(applicants["score"]), np.int8)
    for i in range(len(decisions)):
        decisions[i] = decide(applicants["score"][i], applicants["debt"][i], applicants["income"][i])
    return {"decision": decisions, "approved": int((decisions == 2).sum())}


@program(lambda rng, n: (rng.uniform(1, 80, n), rng.integers(1, 15, n), int(rng.integers(0, 4))), 300)
def basket_total(prices, quantities, tier):
    assert len(prices) == len(quantities), "one quantity for each price"
    total = 0.0
    for price, quantity in zip(prices, quantities):
        assert quantity > 0, "quantities must be positive"
        total += price * quantity * (0.9 if quantity >= 10 else 1.0)
    total *= 1 - DISCOUNTS.get(tier, 0.0)
    shipping = 0.0 if total > 100 or tier == 3 else 7.5
    return {"total": total + shipping, "label": "large" if total > 1000 else "small"}


@program(lambda rng, n: (rng.uniform(0, 300, (n, 64, 3)).astype(np.float32),), 256)
def checked_normalisation(image):
    if not np.isfinite(image).all():
        raise ValueError("the image has NaN or infinity")
    if image.max() > 1.0:
        image = image / 255.0
    spread = image.std()
    if spread < 1e-6:
        return np.zeros_like(image)
    return (image - image.mean()) / spread


@program(lambda rng, n: (rng.integers(0, 20, n).astype(float), {"stock": 50.0, "orders": 0}), 2000)
def restocking(demand, state):
    lost, arriving = 0.0, -1
    for day, wanted in enumerate(demand):
        if day == arriving:
            state["stock"] += 60
        sold = min(wanted, state["stock"])
        lost += wanted - sold
        state["stock"] -= sold
        if state["stock"] < 20 and arriving <= day:
            arriving = day + 3
            state["orders"] += 1
    return lost


class Account:
    def __init__(self, cash):
        self.cash, self.shares, self.entry, self.trades = cash, 0.0, 0.0, []

    def buy(self, price):
        self.shares, self.cash, self.entry = self.cash / price, 0.0, price

    def sell(self, price):
        self.trades.append(price / self.entry - 1)
        self.cash, self.shares = self.shares * price, 0.0


@program(lambda rng, n: (100 * np.exp(np.cumsum(rng.normal(0, 0.02, n + 20))),), 2000)
def backtest(prices, window=5):
    account = Account(1000.0)
    for t in range(window, len(prices)):
        average = prices[t - window : t].mean()
        if not account.shares and prices[t] > average:
            account.buy(prices[t])
        elif account.shares and (prices[t] < average or prices[t] < 0.95 * account.entry):
            account.sell(prices[t])
    return account.cash + account.shares * prices[-1], len(account.trades), sum(account.trades)


@program(lambda rng, n: (np.sort(rng.uniform(0, n, n)), rng.uniform(0, 2, n)), 2000)
def merge_intervals(starts, lengths):
    begins, ends = [starts[0]], [starts[0] + lengths[0]]
    for start, length in zip(starts[1:], lengths[1:]):
        if start <= ends[-1]:
            ends[-1] = max(ends[-1], start + length)
        else:
            begins.append(start)
            ends.append(start + length)
    return np.stack([begins, ends], axis=1)
