"""From a user's model to ATen graphs, through Dynamo."""
