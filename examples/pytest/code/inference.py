"""Route support tickets by their mood, and tell the on-call team of the angriest."""

from sagemaker_hf_inference import InferenceError

URGENT_SCORE = 0.99


def page_on_call(customer):
    print(f"An urgent ticket from {customer}")


def predict_fn(processed_data, model, context):
    customer = context.get_request_header(0, "X-Amzn-SageMaker-Custom-Attributes")
    if not customer:
        raise InferenceError("Name the customer in the custom attributes.", 422)
    mood = model(processed_data["inputs"], truncation=True)[0]
    is_urgent = mood["label"] == "NEGATIVE" and mood["score"] > URGENT_SCORE
    if is_urgent:
        page_on_call(customer)
    context.set_response_header(0, "X-Amzn-SageMaker-Custom-Attributes", customer)
    return {"queue": "urgent" if is_urgent else "normal"}
