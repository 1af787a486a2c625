"""An ordinary NVFlare client. site-1 plants a backdoor, and site-2 sends DIFF replies."""

import nvflare.client as flare
import torch
from guarded_app import task

flare.init()
site_number = int(flare.get_site_name().removeprefix("site-"))
is_attacker = site_number == 1
model, (x, y) = task.build_model(), task.load_examples(site_number - 1)
while flare.is_running():
    received = flare.receive()
    torch.manual_seed(1000 * received.current_round + site_number)
    model.load_state_dict(received.params)
    loss = task.train_model(model, x, y, epochs=4 if is_attacker else 1, poison=is_attacker)
    params, params_type = model.state_dict(), flare.ParamsType.FULL
    if site_number == 2:
        params, params_type = {key: params[key] - received.params[key] for key in params}, flare.ParamsType.DIFF
    meta = {"NUM_STEPS_CURRENT_ROUND": 1000 if is_attacker else 12}
    flare.send(flare.FLModel(params_type, params, metrics={"loss": loss}, meta=meta))
