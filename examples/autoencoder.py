"""
A Dirichlet-process prior on the latent space of a small autoencoder, trained on minibatches.

The data are three of the handwritten digits that scikit-learn ships (Alpaydin and Kaynak, 1998).
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer import SVI, Trace_ELBO
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

from numpyro_nonparam import DPMixture, Posterior, StickVI, families

CODE, HIDDEN, BATCH = 2, 32, 64


def network(name, x, outputs):
    rng = np.random.default_rng(0)
    for layer, size in enumerate([HIDDEN, outputs]):
        start = rng.normal(size=(x.shape[-1], size)) / x.shape[-1] ** 0.5
        x = x @ numpyro.param(f"{name}/w{layer}", start)
        x += numpyro.param(f"{name}/b{layer}", np.zeros(size))
        x = jnp.tanh(x) if layer == 0 else x
    return x


def encode(images):
    loc, scale = jnp.split(network("encoder", images, 2 * CODE), 2, axis=-1)
    return dist.Normal(loc, jax.nn.softplus(scale - 2)).to_event(1)


def encoder(images):
    with numpyro.plate("rows", len(images), subsample_size=BATCH):
        numpyro.sample("code", encode(numpyro.subsample(images, event_dim=1)))


def decoder(prior, images):
    with numpyro.plate("rows", len(images), subsample_size=BATCH):
        pixels = dist.Normal(network("decoder", numpyro.sample("code", prior), 64), 0.2)
        numpyro.sample("image", pixels.to_event(1), obs=numpyro.subsample(images, event_dim=1))


def main(steps=2000):
    images, digits = load_digits(return_X_y=True)
    images, digits = images[np.isin(digits, [0, 3, 4])] / 16, digits[np.isin(digits, [0, 3, 4])]
    key = jax.random.key(0)

    def train(model, guide, start=None):
        svi = SVI(model, guide, numpyro.optim.Adam(0.005), Trace_ELBO())
        return svi.run(key, steps, images, init_params=start, progress_bar=False)

    # An untrained encoder's codes have no clusters to find, so it first learns under a normal
    # prior.
    normal = dist.Normal(np.zeros(CODE)).to_event(1)
    warm = train(lambda images: decoder(normal, images), encoder)
    codes = np.asarray(handlers.substitute(encode, warm.params)(images).sample(key))
    family = families.Gaussian.from_data(codes)

    def clusters(codes):
        mix = DPMixture("mix", family)
        with numpyro.plate("codes", len(codes)):
            numpyro.sample("observed", mix, obs=codes)

    post = StickVI(clusters, progress_bar=False).run(key, codes)

    # Then the networks and the mixture learn together, each starting from its own fit.
    def guide(images):
        handlers.block(post.guide, hide=["codes"])(codes)
        encoder(images)

    joint = train(
        lambda images: decoder(DPMixture("mix", family), images), guide, warm.params | post.params
    )
    codes = handlers.substitute(encode, joint.params)(images).mean
    found = Posterior.from_svi(post.guide, joint.params, codes)["mix"].join_overlapping()

    before, after = (float(result.losses[-200:].mean()) / len(images) for result in (warm, joint))
    score = adjusted_rand_score(digits, found.labels)
    print(
        f"Loss for each image: {before:.2f} under the normal prior, {after:.2f} under the mixture"
    )
    print(
        f"{found.num_clusters} clusters, with an adjusted Rand index of {score:.2f} to the digits"
    )
    return before, after, score


if __name__ == "__main__":
    main()
