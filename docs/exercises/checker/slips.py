"""The usual mistakes. Each is a small edit of answers.py, with the sentence that explains it.

To name a learner's mistake, we run each of these, and see which gives the learner's result.
"""

import re
from typing import NamedTuple


class Slip(NamedTuple):
    exercise: str
    edits: list[str]  # old, new, old, new, ...
    sentence: str


# Each entry begins with its exercise. Then come its edits, as `old => new`, and its sentence.
_TABLE = """
gelu
    0.5 * X * (1 + jnp.tanh(U)) => jax.nn.gelu(X, approximate=False)
    This is the exact GELU, with erf. GPT-2 was trained with the tanh form, which differs a little.
gelu
    * (X + 0.044715 * X**3) => * X + 0.044715 * X**3
    sqrt(2 / pi) multiplies only x. It should multiply the whole sum, the cube too.
gelu
    X**3 => X**2
    The second term has x squared. It should have x cubed, which keeps the sign of x.
gelu
    0.5 * X * (1 => X * (1
    The result is twice too large: 1 + tanh goes from 0 to 2, so it needs the factor 0.5.
gelu
    math.sqrt(2 / math.pi) => (2 / math.pi)
    The constant 2 / pi lacks its square root.
gelu
    jnp.tanh(U) => (jnp.exp(2 * U) - 1) / (jnp.exp(2 * U) + 1)
    exp overflows to inf, and inf / inf is NaN. `jnp.tanh` is safe for any input.
norm
    , mean=1.0 =>
    The gain starts at 0, so the layer would let nothing through. Give it mean=1.0.
norm
    mean=1.0 => std=1.0
    The gain starts random. It should start as ones: that is a mean of 1, and a std of 0.
norm
    var(-1, => var(-1, ddof=1,
    This is the unbiased variance, which divides by d - 1. Layer norm divides by d.
norm
    + 1e-5 =>
    Epsilon is missing, or too small. Without the 1e-5, equal inputs would divide by zero.
norm
    + 1e-5 => + 1e-6
    Epsilon is 1e-6. GPT-2's is 1e-5.
norm
    jnp.sqrt(variance_bt1 + 1e-5) => (jnp.sqrt(variance_bt1) + 1e-5)
    Epsilon is outside the root. Add it to the variance, and then take the root.
norm
    jnp.sqrt(variance_bt1 + 1e-5) => (variance_bt1 + 1e-5)
    It divides by the variance. Divide by its root, to get a variance of 1.
norm
    X_btd.var(-1, keepdims=True) => X_btd.std(-1, keepdims=True) ** 2
    The gradient is NaN, since a std is a root, whose slope at 0 is infinite. Use the variance itself.
norm
    (-1, keepdims => (1, keepdims
    The mean and variance are taken over the positions, which lets the future leak in. Take them
    over the last axis, d.
norm
    (-1, keepdims => (None, keepdims
    There is one mean and one variance for the whole batch. Each position needs its own.
norm
    (X_btd - mean_bt1) => X_btd
    The mean is not subtracted from X before it is divided.
norm
    + bias_d =>
    The bias is made, but never added.
norm
    unit_btd * gain_d + bias_d => (unit_btd + bias_d) * gain_d
    The bias is multiplied by the gain. Multiply first, and add the bias last.
dense
    , std=std =>
    The weights start at 0, so all outputs would be alike, and learn alike. Pass `std`.
dense
    if residual: => if False:
    `residual` changes nothing. It should divide the std by sqrt(2 n_layer).
dense
    if residual: => if True:
    The std is made smaller even when `residual` is false or left out.
dense
    (2 * cx => (cx
    The std is divided by sqrt(n_layer). Each block adds two outputs, so it is sqrt(2 n_layer).
dense
    (n_out,)) => (n_out,), std=std)
    The bias starts random. It should start as zeros.
dense
    (X.shape[-1], n_out) => (n_out, X.shape[-1])
    @ weight => @ weight.T
    The weight is (n_out, n_in), as in PyTorch's Linear. OpenAI's weights are (n_in, n_out).
dense
    weight + bias => weight
    The bias is made, but never added.
attention
    / math.sqrt(K) =>
    The scores are not scaled. Divide them by sqrt(k), or wide heads get very sharp softmaxes.
attention
    math.sqrt(K) => K
    The scores are divided by k. A sum of k random products grows like sqrt(k), so divide by that.
attention
    math.sqrt(K) => math.sqrt(H * K)
    The scores are divided by the root of the model's width, d. Use the width of one head, k.
attention
    [:, None] => [:, None] + 1
    Position 2 can see position 3: the mask lets a query look one ahead, at its own target.
attention
    <= => <
    Position 2 cannot see itself, and position 0 sees nothing at all. The mask is s <= t.
attention
    <= => <
    -jnp.inf => -1e9
    Position 2 cannot see itself, so position 0 is left to average all, the future too. The mask
    is s <= t.
attention
    <= => >=
    The mask is the wrong way round: each position sees the future, and not the past.
attention
    jnp.where(visible_ts, scores_bhts, -jnp.inf) => scores_bhts
    There is no causal mask: position 0 can see every later one, and so could copy its target.
attention
    -jnp.inf => 0
    Hidden scores are set to 0, but exp(0) is 1, so they still count. Set them to -inf.
attention
    (-1, keepdims => (-2, keepdims
    The softmax is over the queries. It should be over the keys, s, which is the last axis.
attention
    odds_bhts.sum(-1, keepdims=True) => jnp.exp(raw - scores_bhts.max(-1)[..., None]).sum(-1)[..., None]
    scores_bhts = jnp.einsum => scores_bhts = raw = jnp.einsum
    The mask comes after the softmax, so the future still takes its share. Mask the scores first.
attention
    Q_bhtk, K_bhsk) / => K_bhsk, Q_bhtk) /
    Queries and keys have changed places: row t of the scores should belong to query t.
attention
    - scores_bhts.max(-1, keepdims=True) =>
    exp overflows, and inf / inf is NaN. Subtract each query's largest score first.
attention
    max(-1, keepdims=True) => max()
    It subtracts the largest score of all, so other queries' odds all become 0, and 0 / 0 is NaN.
    Subtract each query's own largest.
attn
    , residual=True =>
    The output of "c_proj" joins the residual stream, so it should start smaller: residual=True.
attn
    (B, T, H, D // H).swapaxes(1, 2) => (B, H, T, D // H)
    A reshape straight to (b, h, t, k) mixes up positions and heads: it never moves a number.
    Reshape to (b, t, h, k), and then swap two axes.
attn
    A_bhtk.swapaxes(1, 2) => A_bhtk
    The heads are joined by a reshape alone, which mixes up positions and heads. First swap the
    axes back to (b, t, h, k).
attn
    .swapaxes(1, 2) =>
    (B, T, H, D // H) => (B, H, T, D // H)
    The heads are cut and joined by reshapes alone, which mixes up positions. Go by way of
    (b, t, h, k), and swap two axes, both ways.
attn
    (B, T, H, D // H).swapaxes(1, 2) => (B, T, D // H, H).transpose(0, 3, 1, 2)
    A_bhtk.swapaxes(1, 2) => A_bhtk.transpose(0, 2, 3, 1)
    Each head takes every h-th number. Head 0 should take the first k, so d is cut as (h, k).
attn
    Q_btd, K_btd, V_btd = => K_btd, Q_btd, V_btd =
    Queries and keys have changed places. The thirds are Q, K and V, in that order.
attn
    jnp.split(wide, 3, axis=-1) => jnp.moveaxis(wide.reshape(B, T, H, 3, -1), 3, 0)
    It cuts the heads first, and then each into Q, K and V. Cut the three thirds first.
mlp
    , residual=True =>
    The output of "c_proj" joins the residual stream, so it should start smaller: residual=True.
mlp
    gelu(H_btf) => H_btf
    There is no `gelu`, and two dense layers in a row can do no more than one.
mlp
    gelu(H_btf), D, residual=True) => H_btf, D, residual=True))
    return => return gelu(
    `gelu` comes last. It belongs between the two dense layers.
mlp
    return => return X_btd +
    X is added to the result. That is the job of `block`, which would then add it twice.
block
    X_btd + attn => attn
    middle_btd + mlp => mlp
    The layers' results replace X. They should be added to it, so that gradients have a direct way.
block
    "ln_2"), middle_btd => "ln_2"), X_btd
    `mlp` reads the old X. It should read X after the result of `attn` has been added.
block
    middle_btd + mlp => X_btd + mlp
    The result of `mlp` is added to the old X, so what `attn` added is lost.
block
    X_btd + attn => norm(cx.scope("ln_1"), X_btd) + attn
    middle_btd + mlp => norm(cx.scope("ln_2"), middle_btd) + mlp
    The residual stream itself gets normed. Only the copy that a layer reads should be.
block
    X_btd + attn(cx.scope("attn"), norm(cx.scope("ln_1"), X_btd)) => norm(cx.scope("ln_1"), X_btd + attn(cx.scope("attn"), X_btd))
    middle_btd + mlp(cx.scope("mlp"), norm(cx.scope("ln_2"), middle_btd)) => norm(cx.scope("ln_2"), middle_btd + mlp(cx.scope("mlp"), middle_btd))
    The norms come after the sums, as in the first transformer. GPT-2 norms each layer's input.
block
    ln_2 => ln_1
    Both norms have the scope "ln_1", so they share their variables. The second is "ln_2".
embed
    , std=config.init_std =>
    The tables start at 0, so all tokens would look alike. Give both a std of init_std.
embed
    + position_sd[:T] =>
    The positions' rows are not added, so the model is not told the order of the tokens.
embed
    [:T] => [-T:]
    It takes the last rows of the positions' table. Positions count from 0.
embed
    (config.n_ctx, => (T,
    The positions' table is sized by this input. It needs n_ctx rows, of which we use the first t.
unembed
    norm(cx.scope("ln_f"), X_btd) => X_btd
    The final norm, "ln_f", is missing.
unembed
    final_btd @ token_vd.T => jax.nn.softmax(final_btd @ token_vd.T)
    These are probabilities. Return the logits: `cross_entropy` does the softmax, more safely.
transformer
    cx.scope(f"h.{i}") => cx.scope("h.0")
    Every block has the scope "h.0", so all share one set of variables.
transformer
    {i} => {i + 1}
    The blocks' scopes count from 1. The first is "h.0".
transformer
    X_btd = block => last = block
    unembed(cx, X_btd) => unembed(cx, last)
    Every block reads the embedding. Each should read the result of the one before it.
cross_entropy
    Y_bt >= 0 => Y_bt > 0
    A target of 0 is ignored, but token 0 is a token like any other. Only -1 means no target.
cross_entropy
    jnp.where(Y_bt >= 0, surprise_bt, 0) => surprise_bt
    A Y of -1 counts as the last token, as an index of -1 does. The surprise there should be 0.
cross_entropy
    surprise_bt, 0) => -surprise_bt, 0)
    The sign is wrong: this is the log of the probability. The surprise is minus that.
cross_entropy
    jnp.where(Y_bt >= 0, surprise_bt, 0) => surprise_bt.mean()
    This is the mean. Return each position's own surprise; `gradient` will average them.
cross_entropy
    jax.nn.logsumexp(logits_btv, axis=-1) => jnp.log(jnp.exp(logits_btv).sum(-1))
    exp overflows. Use `jax.nn.logsumexp`, which subtracts the largest logit first.
cross_entropy
    jax.nn.logsumexp(logits_btv, axis=-1) - target_bt => -jnp.log(target_bt)
    along_axis(logits_btv => along_axis(jax.nn.softmax(logits_btv)
    A tiny probability rounds to 0, and its log is -inf. Stay in logs, with `jax.nn.logsumexp`.
rows
    positions_bt + 1 => positions_bt
    The targets are not shifted, so the model would learn to copy its input. Y is X one token later.
rows
    tokens[positions_bt + 1] => np.roll(tokens[positions_bt], -1, axis=1)
    The last target is the row's own first token. It should be the next one in the text.
rows
    np.arange(T) => np.arange(T - 1)
    The rows are one too short. T inputs and their targets span T + 1 tokens.
rows
    tokens[positions_bt], tokens[positions_bt + 1] => tokens[positions_bt + 1], tokens[positions_bt]
    X and Y have changed places, so the model would learn to predict the past.
gradient
    / (Y_bt >= 0).sum() =>
    The loss is a sum, so it grows with the batch. Divide by the number of targets.
gradient
    (Y_bt >= 0).sum() => Y_bt.size
    The mean is over all positions. Those with no target should not be counted.
gradient
    Y_bt >= 0 => Y_bt > 0
    Targets of 0 are not counted, but token 0 is a token like any other.
gradient
    Context(cx.config, variables) => cx
    The gradient is 0, since the loss reads `cx`, and not the variables that JAX passed to it.
adamw
    / (1 - recipe.beta1**step) =>
    / (1 - recipe.beta2**step) =>
    There is no bias correction. The running means start at 0, so divide each by 1 - beta^step.
adamw
    / (1 - recipe.beta2**step) =>
    Only the mean has its bias correction. The square needs one too, with beta2.
adamw
    **step => **state.step
    The bias correction uses the old step, which at the first update divides by 0. Use the new one.
adamw
    learning_rate(step, recipe) => recipe.lr
    The rate is recipe.lr, which is only its peak. Ask `learning_rate` for this step's.
adamw
    learning_rate(step, => learning_rate(state.step,
    The rate is that of the old step, which at the first update is 0. Use the new step.
adamw
    TrainState(step, => TrainState(state.step,
    The new state has the old step, so the schedule would never move on.
adamw
    (jnp.sqrt(full_square) + 1e-8) => jnp.sqrt(full_square + 1e-8)
    Adam's epsilon is inside the root, where it acts like 1e-4. Here, unlike in `norm`, it is outside.
adamw
    + 1e-8 =>
    Adam's epsilon is missing, so a gradient of 0 would give 0 / 0.
adamw
    if W.ndim > 1 else 0 =>
    Gains and biases decay too. Only matrices should.
adamw
    + decay * W =>
    There is no weight decay, which is the W in AdamW.
adamw
    lr * (direction + decay * W) => lr * direction - decay * W
    The decay is not multiplied by the learning rate.
adamw
    W - lr => W + lr
    The step goes uphill. The gradient points to a higher loss, so subtract.
adamw
    shrink * grads => grads
    The gradient is not clipped: one bad batch could undo much training.
adamw
    jnp.minimum(1, recipe.clip / grad_norm) => recipe.clip / grad_norm
    A small gradient is scaled up to the clip. Only one above the clip should be scaled.
adamw
    shrink * grads[name] => grads[name] * jnp.minimum(1, recipe.clip / jnp.linalg.norm(grads[name]))
    Each gradient is clipped by its own norm, which turns the step. Use one factor for all.
adamw
    shrink * grads[name] => jnp.clip(grads[name], -recipe.clip, recipe.clip)
    Each entry is clipped by itself, which turns the step. Scale all by one factor.
draw
    logits_v / temperature => logits_v * temperature
    The logits are multiplied by the temperature. Divide, so that a low one favours the likeliest.
draw
    / temperature =>
    The temperature has no effect. Divide the logits by it.
draw
    logits_v / temperature => jax.nn.softmax(logits_v / temperature)
    `categorical` gets probabilities. It takes logits, and does the softmax itself.
draw
    if top_k > 0: => if False:
    top_k has no effect: tokens outside the likeliest k are drawn too.
draw
    logits_v >= lowest_kept => logits_v > lowest_kept
    Only top_k - 1 tokens can be drawn. The k-th likeliest belongs in too.
draw
    -jnp.inf => 0
    The logits outside the top k are set to 0, which leaves them a chance. Set them to -inf.
draw
    categorical(key, => categorical(jax.random.key(0),
    Every key gives the same token. Draw with the key that you are given.
dense_backward
    "bti,bto->io", X_bti, dY_bto => "bti,bto->bio", X_bti, dY_bto
    dweight is not summed over the batch. Every row uses the same weight, so their gradients add up.
dense_backward
    "bti,bto->io", X_bti, dY_bto => "ti,to->io", X_bti[0], dY_bto[0]
    dweight has only the first row's part. Sum over the batch.
dense_backward
    sum((0, 1)) => sum(0)
    dbias is summed over the rows, but not over the positions. Every position adds the same bias.
dense_backward
    sum((0, 1)) => mean((0, 1))
    dbias is a mean. Gradients add up; the loss's own mean is already in dY.
dense_backward
    ->io => ->oi
    dweight is transposed. A gradient has the shape of what it belongs to.
gelu_backward
    dY * slope => slope
    This is the slope of gelu alone. The chain rule multiplies it by dY.
gelu_backward
    * slope_of_U =>
    The slope of U by X is missing. The chain rule goes on inside the tanh.
gelu_backward
    3 * 0.044715 => 0.044715
    The slope of X^3 lacks its factor 3.
gelu_backward
    0.5 * (1 + tanh) + =>
    One term of the product rule is missing: X is also a factor, outside the tanh.
norm_backward
    - through_mean - through_variance =>
    The mean and the variance are treated as constants, but each depends on every entry of X.
norm_backward
    - through_mean =>
    The term for the mean is missing: each entry of X moves the mean, and so all the outputs.
norm_backward
    - through_variance =>
    The term for the variance is missing: each entry of X moves the spread, and so all the outputs.
norm_backward
    dY_btd * gain_d => dY_btd
    dunit lacks the gain, by which `unit` was multiplied on the way forward.
norm_backward
    (dY_btd * unit_btd) => (dY_btd * X_btd)
    dgain uses X, but what the gain multiplied was `unit`.
norm_backward
    + 1e-5 =>
    The spread lacks its epsilon. Use the same 1e-5 as on the way forward.
attention_backward
    dscores_bhts / math.sqrt(K) => dscores_bhts
    dQ and dK are sqrt(k) times too large. The scores were divided by that, and so is their slope.
attention_backward
    - (P_bhts * dP_bhts).sum(-1, keepdims=True) => * (1 - P_bhts)
    Each probability is treated as if it depended only on its own score. Through the sum, it
    depends on all of its query's scores.
attention_backward
    jnp.where(visible_ts, scores_bhts, -jnp.inf) => scores_bhts
    P is computed with no causal mask, so gradients flow to the future.
attention_backward
    "bhts,bhtk->bhsk", dproduct => "bhst,bhtk->bhsk", dproduct
    dK sums over the keys. Each key meets many queries, so sum over t: transpose dscores.
attention_backward
    "bhts,bhtk->bhsk", P_bhts => "bhst,bhtk->bhsk", P_bhts
    dV sums over the keys. Each value goes to many queries, so sum over t: transpose P.
cross_entropy_backward
    Y_bt >= 0 => Y_bt > 0
    A target of 0 gets no gradient, but token 0 is a token like any other.
cross_entropy_backward
    jnp.where(Y_bt >= 0, dsurprise_bt, 0) => dsurprise_bt
    Positions with no target get a gradient. Their surprise is always 0, so their slope is 0.
cross_entropy_backward
    jnp.where(Y_bt >= 0, dsurprise_bt, 0) => Y_bt >= 0
    This is the slope alone. The chain rule multiplies it by dsurprise.
cross_entropy_backward
    return => return -
    The sign is wrong. Raising the target's logit lowers the surprise, so it is softmax less 1.
embedding_backward
    from_embed_vd + from_unembed_vd => from_embed_vd
    Only the use in `embed` is counted. The table also makes the logits: add that gradient.
embedding_backward
    from_embed_vd + from_unembed_vd => from_unembed_vd
    Only the use in `unembed` is counted. The table also makes the embedding: add that gradient.
embedding_backward
    .add( => .set(
    A token that occurs twice gets only one of its gradients. Use `.add`, not `.set`.
jitted_step
    @partial(jax.jit, static_argnames=("loss_fn", "recipe")) =>
    Each step runs the Python again: there is no jit, or each step makes a new function to jit.
jitted_step
    return new_state => return state
    It returns the old state. `adamw` changes nothing in place: it returns a new one.
cached_attention
    <= position => < position
    The new token cannot see itself. It may see the slots up to and including `position`.
cached_attention
    <= position => >= 0
    The query sees the later slots too, and they hold rubbish. Mask them.
cached_attention
    (K_bhsk, V_bhsk) => cache
    It returns the old cache. `.at[...].set(...)` changes nothing in place: it gives a new array.
cached_attention
    .set( => .add(
    The new key and value are added to the rubbish in their slot. They should replace it.
cached_attention
    / math.sqrt(K) =>
    The scores are not divided by sqrt(k), as they are in `attention`.
device_dropout
    jax.random.fold_in(key, jax.lax.axis_index("data")) => key
    All devices have the same key, and so one dropout mask. Fold the device's number into the key.
device_dropout
    share_bd / (1 - rate) => share_bd
    The kept entries are not scaled up, so the mean would be lower in training than after it.
device_dropout
    own_key, 1 - rate => own_key, rate
    Entries are kept with the probability `rate`. That should be the chance of being zeroed.
parallel_gradient
    , check_vma=False =>
    The gradient is 8 times too large. Without check_vma=False, JAX has already summed it over the
    8 devices, and the mean of 8 such sums is still the sum.
parallel_gradient
    pmean => psum
    The loss and the gradient are 8 times too large: they are summed over the devices. Average them.
parallel_gradient
    jax.lax.pmean((loss, grads), "data") => jax.lax.pmean(loss, "data"), grads
    The gradient is only the first device's. Average it over the devices, as you do the loss.
parallel_gradient
    jax.lax.pmean((loss, grads), "data") => loss, jax.lax.pmean(grads, "data")
    The loss is only the first device's. Average it over the devices, as you do the gradient.
parallel_gradient
    jax.lax.pmean((loss, grads), "data") => loss, grads
    These are only the first device's results. Devices tell each other nothing without a `pmean`.
parallel_gradient
    (WHOLE, ROWS, ROWS) => (WHOLE, WHOLE, WHOLE)
    The numbers are right, but the whole batch is computed in one place, or in every place. Give
    each device its share of the rows.
"""


def _read(table: str) -> list[Slip]:
    slips = []
    for entry in re.split(r"\n(?=\S)", table.strip()):
        exercise, *lines = map(str.strip, entry.split("\n"))
        edits = [side.strip() for line in lines if "=>" in line for side in line.split("=>")]
        slips.append(Slip(exercise, edits, " ".join(line for line in lines if "=>" not in line)))
    return slips


SLIPS = _read(_TABLE)

# Mistakes that raise an error, by a pattern of its type and message.
ERRORS = {
    "^TracerArrayConversionError": (
        "A NumPy function got one of JAX's tracers, which under jit and grad stand in for arrays. "
        "Use jnp here, and not np."
    ),
    "^TracerBoolConversionError": (
        "Python's `if`, `min` and `max` need a value, and under jit an array has none yet. "
        "Use jnp.where, jnp.minimum or jnp.maximum."
    ),
    "^(ConcretizationTypeError|TracerIntegerConversionError)": (
        "Under jit an array has no value yet, so it cannot become a Python number, as int(), "
        "float() and `math` ask. Keep it an array, and use jnp."
    ),
    "^NonConcreteBooleanIndexError": (
        "A[mask] has a shape that depends on values, which jit cannot compile. "
        "Keep the shape, and use jnp.where."
    ),
    "^IndexError.*(static|[Ss]lice)": (
        "A slice up to a tracer has a shape that depends on a value, which jit cannot compile. "
        "Keep all the slots, and mask some."
    ),
    "immutable": "JAX's arrays never change. In place of `A[i] = x`, write `A = A.at[i].set(x)`.",
    "Context.*(valid JAX type|abstract array)": (
        "JAX transforms functions of arrays, and of dicts and tuples of them. A Context is none of "
        "those: pass cx.variables, and make a new Context inside."
    ),
    "abstract array|valid JAX type": (
        "jit got an argument that is not an array. Name it in static_argnames."
    ),
    "Non-hashable static": "An argument that holds arrays is named as static. It should not be.",
    "scalar-output": "A gradient is that of one number. Take the mean first.",
}
