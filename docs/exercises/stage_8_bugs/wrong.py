"""SPOILERS: the programs that are wrong, from easy to hard."""

from .program import Bug

FIRST_CALL = ["tbreak loss", "c"]
FIRST_REPORT = ["tbreak report", "c", "up"]

WRONG = [
    Bug(
        symptom="The loss is 0.00 after a few dozen steps! But val_loss is worse than at the "
        "start, and the sample is one byte over and over.",
        fault=["return rows_bt[:, :-1], rows_bt[:, 1:]  # a token's target is the token after it"]
        + ["return rows_bt[:, -config.n_ctx :], rows_bt[:, 1:]"],
        measure="No model predicts English that well, so the task must be too easy. Turn one row "
        "of the batch back into text, inputs and targets, and read it.",
        commands=[*FIRST_CALL, "p bytes(X_bt[0].tolist())", "p bytes(Y_bt[0].tolist())"],
        look="The second line should begin one byte later than the first.",
        cause="`simplest_rows` returns the same slice of each row twice, so a token is its own "
        "target. The inputs should be `rows_bt[:, :-1]`.",
        moral="The model learnt to copy its input, which is of no use on honest rows. A test that "
        "`X_bt[:, 1:]` equals `Y_bt[:, :-1]` would have caught it.",
    ),
    Bug(
        symptom="The loss starts above 7, and ends a little high. I suppose it needs more steps.",
        fault=["mean + std * rng.standard", "mean + std**0.5 * rng.standard"],
        measure="A new model knows nothing, so its loss should be near that of guessing: the log "
        "of the vocabulary's size. A higher one means that it is sure of something. How large are "
        "its weights?",
        commands=[*FIRST_REPORT, "p np.log(config.n_vocab)"]
        + ['p config.init_std, cx.variables["wte.weight"].std()'],
        look="The two numbers in the last line should be the same.",
        cause="`get_variable` takes the root of `std`, as if that were a variance.",
        moral="Weights three times too large gave large logits, which were confidently wrong. A "
        "test that the first loss is near log(n_vocab) would have caught it.",
    ),
    Bug(
        symptom="The training loss is wonderful, but val_loss soon climbs. I suppose it needs more "
        "dropout.",
        fault=["rng.integers(len(text) - config.n_ctx, size", "rng.integers(config.n_vocab, size"],
        measure="300 steps read a sixth of the text, so hardly a row should come twice. Find out "
        "where in the text a batch's rows come from.",
        commands=[
            *FIRST_REPORT,
            "p len(text), sorted(map(text.find, map(bytes, batch[0].tolist())))",
        ],
        look="The places should be spread over the whole length.",
        cause="`simplest_rows` draws its starts below the size of the vocabulary, and not below "
        "the length of the text.",
        moral="All rows came from the first 300 bytes, and the model learnt those by heart. A test "
        "that rows begin all over the text would have caught it.",
    ),
    Bug(
        symptom="Every number is nan, from the first step on.",
        fault=["distance_ts >= 0  #", "distance_ts > 0  #"],
        measure="A NaN spreads to all that it touches, so find the first. JAX can raise an error "
        "at the operation that makes one, and the first call of the model is not compiled.",
        commands=[*FIRST_CALL, 'jax.config.update("jax_debug_nans", True)', "c"],
        look="Find the last line of your own file in the traceback. Which of its inputs can be "
        "infinite, and for which position?",
        cause="The mask in `attention` hides a position from itself. So the first has nothing to "
        "look at, its largest score is -inf, and -inf - -inf is NaN.",
        moral="One row of NaN in each head reached the mean. A test of `attention` on a single "
        "token, whose result must be that token's value, would have caught it.",
    ),
    Bug(
        symptom="I may have found something: val_loss is far below 1, so this is no overfitting! "
        "Oddly, the sample is gibberish.",
        fault=["start = 0  # the position of the first token that the model is given"]
        + ["start = 1  # the position of the first token that the model is given"],
        measure="Scoring has the whole row, and sampling has only the past. Change a later token, "
        "and see whether an earlier position's logits move.",
        commands=[*FIRST_CALL, "A = transformer(cx, X_bt)"]
        + ["B = transformer(cx, X_bt.at[:, 9].add(1))", "p abs(A - B).max((0, 2))[:11] > 1e-4"],
        look="Only positions 9 and 10 may be True. If earlier ones are, stop in `attention`, and "
        "print `visible_ts` and all that it is made of.",
        cause="`Context.start` is 1, so the mask counts each query one place too far on.",
        moral="Each position could look one ahead, at its own target, in validation too. The test "
        "that you have just made by hand would have caught it, and belongs in every model's tests.",
    ),
    Bug(
        symptom="The loss falls to about 3 and stalls, and towards the end it even rises. I have "
        "not touched the data.",
        fault=["-lr * (direction + decay * W)", "-(lr * direction + decay * W)"],
        measure="Can it learn one batch by heart? If not, the data is not to blame, and the model "
        "or the optimiser is. Then see what has become of the weights.",
        commands=[
            *FIRST_REPORT,
            "for _ in range(280): state, metrics = update(state, batch, key, config, recipe)",
            'p float(metrics["loss"]), float(state.variables["h.0.mlp.c_fc.weight"].std())',
        ],
        look="A healthy model's loss is then below 0.1, and these weights are near 0.1 still.",
        cause="In `adamw` the decay is not multiplied by the learning rate.",
        moral="Each step took a tenth off every matrix, and at the end, when the rate fell, only "
        "that was left. A test that a tiny rate hardly changes a weight would have caught it.",
    ),
    Bug(
        symptom="The first loss is a perfect 5.55, but val_loss ends near 2.55, and grad_norm is "
        "small all along.",
        fault=["(centred_btd * centred_btd).mean(-1", "(centred_btd * centred_btd).sum(-1"],
        measure="Look at the size of the activations in each layer. What comes out of a layer "
        "norm, and so the queries, keys and values, should be of a size near 1.",
        commands=[
            *FIRST_CALL,
            "Context.mark = lambda cx, name, X: print(cx.path + name, X.std().round(2)) or X",
            "p transformer(cx, X_bt).shape",
        ],
        look="`final` is the output of a layer norm, whose gain is still 1.",
        cause="`norm` divides by the root of a sum of squares, and not of their mean.",
        moral="Every layer's input was 8 times too small, the root of the width, and the gains "
        "took long to make up for it. A test that `norm` gives a variance of 1 would have caught "
        "it.",
    ),
    Bug(
        symptom="It trains, but val_loss stops near 2.55, and the sample has hardly a real word.",
        fault=["jax.lax.dynamic_slice_in_dim(position_sd, cx.start, T)  # [start : start + T]"]
        + ["jax.lax.dynamic_index_in_dim(position_sd, cx.start)"],
        measure="A weight that gets no gradient is not used. For each variable, find the share of "
        "its gradient that is exactly 0.",
        commands=[*FIRST_REPORT, "_, grads = gradient(cx, *batch)"]
        + ["pp jax.tree.map(lambda G: round(float((G == 0).mean()), 2), grads)"],
        look="All should be near 0.",
        cause="`embed` takes one row of the table of positions, and broadcasting adds it to all.",
        moral="The model could not tell which byte came just before, and broadcasting hid the "
        "wrong shape. A test that each row of the table gets a gradient would have caught it.",
    ),
    Bug(
        symptom="The losses are fine, but the sample is dull. Perhaps the model is too small?",
        fault=["length: int, key: Array)", "length: int, own_key: Array)"],
        measure="Is it the model, or the dice? Draw the same token many times, with different "
        "keys.",
        commands=[
            "tbreak LINE text += bytes",
            "c",
            "keys = jax.random.split(key, 20)",
            "p set(map(int, map(partial(draw, variables, X_1t, 7), keys)))",
        ],
        look="Many letters can begin a speech, so there should be about ten different ones.",
        cause="`draw` ignores the key that it is given, and reads `key` from outside. jit has "
        "frozen that, so every token is drawn with the same key.",
        moral="The same key gives the same noise, so the same few bytes were favoured in every "
        "draw. A test that equal logits give many different bytes would have caught it.",
    ),
    Bug(
        symptom="It learns, but very slowly. I have checked the model against the lesson, line by "
        "line.",
        fault=[
            "\n\ndef two_devices",
            "steps_done = 0\n\n\ndef two_devices",
            "adamw(state, grads, recipe)\n    return state, metrics",
            "adamw(state._replace(step=steps_done), grads, recipe)\n    return state, metrics",
            "    rng = default_rng(recipe.seed)\n",
            "    global steps_done\n    rng = default_rng(recipe.seed)\n",
            "recipe.steps + 1):\n",
            "recipe.steps + 1):\n        steps_done = step - 1\n",
        ],
        measure="Is the step taking the rate that you think? When compiled code surprises you, run "
        "the same function without jit, and compare.",
        commands=[
            "tbreak report, step == 90",
            "c",
            "up",
            'p float(metrics["lr"]), float(learning_rate(step, recipe))',
            'p float(update.__wrapped__(state, batch, key, config, recipe)[1]["lr"])',
        ],
        look="All three should be the same. If only the compiled one is off, what does the "
        "function read that is not one of its arguments?",
        cause="`update` reads the global `steps_done`. Leave the count to `state.step`.",
        moral="jit runs Python once, and freezes each global as it was then. So every step had an "
        "early rate of the warm-up. A test of the rate at a later step would have caught it.",
    ),
    Bug(
        symptom="Training and the sample look healthy, but val_loss jumps about, far above the "
        "training loss. Are the last plays so different?",
        fault=["np.linspace(0, len(tokens) - config", "np.linspace(SPLIT, len(TEXT) - config"],
        measure="Before you believe a score, read what was scored.",
        commands=[*FIRST_REPORT, "p bytes(held_out[0][5].tolist())"]
        + ["p jnp.arange(3)[np.array([7, 8])]"],
        look="The first line should be English. The second shows what JAX does where NumPy would "
        "raise an IndexError.",
        cause="`held_out_rows` counts its starts in the whole text, but indexes only the last "
        "tenth.",
        moral="JAX clamps an index that is out of range, so each row was the last byte over and "
        "over. Cutting rows in NumPy, or a test that each occurs in the text, would have caught "
        "it.",
    ),
    Bug(
        symptom="val_loss stops near 2.65, well above the usual. Each line of the model looks "
        "right to me, and it is certainly causal: I checked.",
        fault=['"bhtk,bhsk->bhts"', '"bhtk,dhsk->bhts"'],
        measure="Positions are not all that can leak. Change one row of the batch, and see whether "
        "another row's logits move.",
        commands=[
            *FIRST_CALL,
            "Context.mark = lambda cx, name, X: print(cx.path + name, X[1].sum()) or X",
            "p transformer(cx, X_bt[:2]).shape",
            "p transformer(cx, X_bt[:2].at[0].add(1)).shape",
        ],
        look="Only row 0 was changed, so the two lists, of row 1, should agree. Where do they "
        "part?",
        cause="The einsum in `attention` has another letter for the keys' rows, so it sums over "
        "them.",
        moral="Each query met the sum of all rows' keys, which is mostly noise. A test that a row "
        "gets the same logits alone as in a batch would have caught it.",
    ),
    Bug(
        symptom="The first loss is fine, and all after it is nan. A lower rate does not help.",
        fault=[
            "jnp.where(is_kept, row / keep, 0)",
            "jnp.where(is_kept, row / (keep * is_kept), 0)",
        ],
        measure="The first step's loss is finite and its grad_norm is not, so the NaN is made on "
        "the way back. Take a gradient without jit, just as the step does, and have JAX stop at "
        "it.",
        commands=[
            *FIRST_REPORT,
            "cx = Context(config, cx.variables, key_b=jax.random.split(key, 16))",
            "import traceback",
            'jax.config.update("jax_debug_nans", True)',
            "exec('try: gradient(cx, *batch)\\nexcept FloatingPointError: traceback.print_exc()')",
        ],
        look="The traceback has two parts. The first leads to the line whose backward pass failed.",
        cause="`dropout` divides by 0 in the branch that `jnp.where` does not take.",
        moral="On the way forward `where` hid the infinities. On the way back, their gradient of 0 "
        "was divided by 0. A test of the gradient with dropout on would have caught it.",
    ),
    Bug(
        symptom="The losses are much as in your healthy run, but my grad_norm is higher. Does that "
        "matter?",
        fault=['gradient(cx, *rows, loss_fn=lambda *own: jax.lax.pmean(loss(*own), "rows"))']
        + ['jax.lax.pmean(gradient(cx, *rows), "rows")'],
        measure="Adam and the clip hide a gradient's size. Compare the step's raw gradient with a "
        "plain one, on the same batch and without dropout.",
        commands=[
            *FIRST_REPORT,
            "calm = replace(config, dropout=0.0)",
            "_, grads = gradient(Context(calm, state.variables), *batch)",
            'plain = adamw(state, grads, recipe)[1]["grad_norm"]',
            'p float(update(state, batch, key, calm, recipe)[1]["grad_norm"] / plain)',
        ],
        look="It should be 1. A whole number means that something has been added up too often.",
        cause="Inside shard_map, the gradient of weights that all devices share is summed over "
        "them already, so `pmean` after it changes nothing. Average the loss, and differentiate "
        "that.",
        moral="The gradient was multiplied by the number of devices, which on a pod would clip "
        "every step. A test of raw gradients against one device would have caught it.",
    ),
]
