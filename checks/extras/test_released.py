"""What has been released keeps working: every name, argument and flag."""

import inspect
import pickle
import shutil

import jax
import numpy as np
import pytest
from support import FIXTURES, run

import jax_transformer as jt
import tpu_utils

# name(arguments), where those after * need only be keywords. More may follow, with defaults.
RELEASED = {
    jt: """
        Variables Cache Batch END_OF_TEXT UserError require(condition,message) say(text,end)
        Config(*,n_vocab,n_ctx,n_embd,n_head,n_layer,dropout,init_std,dtype,remat)
        VariableContext(config,variables,seed,*,key_b,cache,start,path)
        VariableContext.scope(self,name) VariableContext.get_variable(self,name,shape,mean,std)
        gelu(X) dropout(cx,X) norm(cx,X_btd) dense(cx,X,n_out,residual) attn(cx,X_btd)
        mlp(cx,X_btd) block(cx,X_btd) transformer(cx,X_bt) loss(cx,X_bt,Y_bt)
        Recipe(*,steps,batch_size,lr,warmup,beta1,beta2,weight_decay,clip,accumulate,seed)
        TrainState(step,variables,mean,square) init_state(variables) learning_rate(step,recipe)
        adamw(state,grads,recipe) loss_and_gradients(state,batch,config,recipe,mesh)
        train_step(state,batch,config,recipe,mesh) empty_cache(config,slots)
        decode_step(variables,cache,X_bt,start,length,config)
        generate(config,variables,prompt,*,tokens,temperature,top_k,seed,end)
        Tokenizer(vocab,merges,added,end_text) Tokenizer.encode(self,text)
        Tokenizer.to_bytes(self,ids) Tokenizer.decode(self,ids) Tokenizer.stream(self,ids)
        Corpus(paths,tokenizer,encoding) Corpus.read(self,start,stop) Corpus.fingerprint(self)
        Corpus.windows(self,starts_b,stop,n_ctx) evaluate(config,variables,corpus,start,stop,mesh)
        load_tokenizer(model) variable_shapes(config) load_model(model)
        save_model(path,config,variables,tokenizer) main(argv)
        train(config,recipe,tokens,mesh,state) activations(config,variables,X_bt,edits)
        Metrics Shortcuts(blocked,flat,rounded) VariableContext.mark(self,name,X)
        attention(cx,Q_bhtk,K_bhsk,V_bhsk) blocked_attention(cx,Q_bhtk,K_bhsk,V_bhsk)
        embed(cx,X_bt) unembed(cx,X_btd) gradient(cx,X_bt,Y_bt) state_layout(state,recipe,mesh)
        windows(config,tokens,starts_b) batch_starts(step,n_tokens,config,recipe)
        plain_call(config,variables,batch,seed) score(variables,X_bt,Y_bt,config)
        rows_to_score(config,mesh) padded_length(length,config) candidates(logits_v,top_k,top_p)
        generate(config,variables,prompt,*,top_p,banned,samples,edits) train_and_sample(path)
        Corpus(paths,tokenizer,encoding,*,format_1) Corpus.section(self,start,stop)
    """,
    tpu_utils: """
        UserError PEAK_FLOPS require(condition,message) make_mesh(devices) replicate(tree,mesh)
        shard_rows(load,items,mesh) to_host(tree) data_parallel(fn,mesh) fast_dtype()
        use_cpu_cores(rows) hasty_compiler() user_cache() initialize() say(text,end)
        from_all_hosts(value) broadcast(tree,host) together() stop_requests()
        fold_key shardings(tree,mesh,cut) place(tree,layout) has_extras()
        from_extras(name,offered,module)
    """,
}
FLAGS = {
    "train": """preset init tokenizer encoding out log-every eval-every eval-tokens save-every debug
        profile n-ctx n-embd n-head n-layer dropout init-std dtype remat steps batch-size lr warmup
        beta1 beta2 weight-decay clip accumulate seed val shard-adam template""",
    "sample": "prompt dtype debug tokens temperature top-k seed top-p samples prompt-file",
    "eval": "encoding dtype debug eval-tokens template stride per-token",
}


@pytest.mark.parametrize("module", RELEASED, ids=lambda module: module.__name__)
def test_names_and_arguments(module):
    starred = {}
    exec(f"from {module.__name__} import *", starred)
    for entry in RELEASED[module].split():
        name, has_arguments, arguments = entry.rstrip(")").partition("(")
        thing = eval(name, starred)
        if has_arguments:
            in_order, _, keywords = (
                part.replace(",", " ").split() for part in arguments.partition("*")
            )
            signature = inspect.signature(thing)
            assert list(signature.parameters)[: len(in_order)] == in_order, name
            signature.bind(*in_order, **dict.fromkeys(keywords))
    assert not hasattr(module, "never_released")


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command, capsys):
    with pytest.raises(SystemExit):
        jt.main([command, "--help"])
    assert {f"--{flag}" for flag in FLAGS[command].split()} <= set(capsys.readouterr().out.split())


def test_a_seed_gives_the_tokens_that_it_always_has():
    """The expected ids are those of the release that wrote the folder."""
    shutil.copytree(FIXTURES / "run_format_1_joined", "m")
    config, variables, _ = jt.load_model("m")
    for how, ids in [
        ({}, [136, 111, 52, 153, 115, 227, 227, 222, 106, 30, 116, 227]),
        (dict(top_k=5, seed=3), [116, 109, 9, 9, 7, 29, 32, 116, 116, 227, 116, 111]),
        (dict(temperature=1.5, seed=1), [165, 30, 229, 29, 223, 165, 137, 253, 115, 9, 237, 194]),
    ]:
        assert list(jt.generate(config, variables, [84, 111], tokens=12, **how)) == ids
    assert run("sample m --prompt To --tokens 4 --top-k 5 --seed 3") == "Totm\t\t"


def test_the_first_releases_readme_still_runs():
    tokenizer, config, recipe = jt.Tokenizer(), jt.Config(n_layer=1), jt.Recipe(steps=100, lr=0.01)
    ids = np.array([tokenizer.encode("To be, or not to be")])
    X_bt, Y_bt = ids[:, :-1], ids[:, 1:]
    cx = jt.VariableContext(config, seed=0)
    jt.loss(cx, X_bt, Y_bt)
    state = jt.init_state(cx.variables)
    gradient = jax.jit(jax.grad(lambda W: jt.loss(jt.VariableContext(config, W), X_bt, Y_bt)))
    for _ in range(recipe.steps):
        state, _ = jt.adamw(state, gradient(state.variables), recipe)
    more = jt.generate(config, state.variables, tokenizer.encode("To be"), tokens=14, temperature=0)
    assert tokenizer.decode(more) == ", or not to be"


def test_the_extras_functions_can_be_sent_to_another_process():
    for function in jt.load_model, jt.save_model, jt.load_tokenizer:
        assert pickle.loads(pickle.dumps(function)) is function
