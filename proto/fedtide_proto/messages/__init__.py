"""What Fedtide's server and ClientApp say to each other, as Flower records.

| Message type   | The server sends                   | The client answers                | Module      |
|----------------|------------------------------------|-----------------------------------|-------------|
| `query.survey` | the settings that both must share  | its id and a summary of its data  | setup.py    |
| `query.setup`  | `Setup`, and any frozen tensors    | its id and its number of examples | setup.py    |
| `train`        | the model, `LocalWork`, a shift    | `Update`                          | training.py |
| `evaluate`     | the last and the averaged model    | metrics on its held-out data      | training.py |
| `query.probe`  | a model, `LocalWork`, a `Request`  | a `Reading`                       | probe.py    |
| `query.results`| the shared model, a `Request`      | a `SiteResult`                    | results.py  |

privacy.py has the terms of a private run, and ../secure_aggregation/ the messages of a secure sum.
"""
