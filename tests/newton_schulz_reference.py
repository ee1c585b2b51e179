"""Newton-Schulz as its formula reads, with the published coefficients."""

import torch

POLAR_EXPRESS = [
    (a / 1.05, b / 1.05**3, c / 1.05**5)
    for a, b, c in [
        (8.28721201814563, -23.595886519098837, 17.300387312530933),
        (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
        (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
        (3.3184196573706015, -2.488488024314874, 0.51004894012372),
        (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    ]
]
YOU = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]
PRESETS = {"POLAR_EXPRESS_COEFFICIENTS": POLAR_EXPRESS, "YOU_COEFFICIENTS": YOU}


def plain(u, coefficients=POLAR_EXPRESS, eps=1e-7, dtype=torch.float64):
    """Newton-Schulz as its formula reads."""
    x = (u.double() / (u.double().norm() + eps)).to(dtype)
    tall = x.shape[0] > x.shape[1]
    x = x.T if tall else x
    for a, b, c in coefficients:
        r = x @ x.T
        x = torch.addmm(x, torch.addmm(r, r, r, beta=b, alpha=c), x, beta=a)
    return (x.T if tall else x).double()
