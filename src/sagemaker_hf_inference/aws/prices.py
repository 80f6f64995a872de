"""What an endpoint costs on demand, from AWS's price list."""

import json
from dataclasses import dataclass

from sagemaker_hf_inference.aws.account import Account, CallError
from sagemaker_hf_inference.aws.api import Fields

_HOURS_IN_A_MONTH = 730


@dataclass(frozen=True)
class Price:
    dollars: float  # for an hour of one instance, or for a second of one serverless request
    is_serverless: bool
    what: str

    @classmethod
    def of(cls, account: Account, variant: Fields) -> "Price":
        """Raises CallError where the list cannot be read, or has no one price for the variant."""
        if size := variant.get("ServerlessConfig"):
            what = usage = f"ServerlessInf:Mem-{size['MemorySizeInMB'] // 1024}GB"
            terms = {"productFamily": "ML Serverless"}
        else:
            what = variant.get("InstanceType", "a pool of instance types")
            usage, terms = f"Host:{what}", {"instanceName": what, "component": "Hosting"}
        if account.is_offline:
            raise CallError("It needs AWS credentials and a region.")
        terms["regionCode"] = account.region
        filters = [{"Type": "TERM_MATCH", "Field": name, "Value": value} for name, value in terms.items()]
        listed = account.find_all(
            "pricing", "get_products", "PriceList", ServiceCode="AmazonSageMaker", Filters=filters
        )
        products = {_usage_of(one): one for one in map(json.loads, map(str, listed))}
        # Other ways to host on the type may have rows too. A usage type starts with a code for the region.
        chosen = [one for name, one in products.items() if name.endswith(usage)]
        prices = {price for one in chosen or ([] if size else products.values()) for price in _prices_in(one)}
        if len(prices) != 1:
            raise CallError(f"It has {'several prices' if prices else 'no price'} for {what} in {account.region}.")
        return cls(prices.pop(), bool(size), what)

    def of_a_million(self, per_second: float, mean_seconds: float, instances: int) -> float:
        """Requests, at the rate that kept these instances busy, or of this length if serverless."""
        return 1e6 * self.dollars * (mean_seconds if self.is_serverless else instances / 3600 / per_second)

    def basis(self, instances: int) -> str:
        """What `of_a_million` rests on."""
        if self.is_serverless:
            return "that of the time that the requests took. It is a little high, as that includes the network."
        hourly = dollars(instances * self.dollars)
        return f"that of the endpoint's {instances} x {self.what} at {hourly} an hour, if they are always this busy."


def of_variant(account: Account, variant: Fields, fewest: int, most: int) -> str:
    """The price in words, for a number of instances or a range of them."""
    try:
        price = Price.of(account, variant)
    except CallError as error:
        return unreadable(error)
    if price.is_serverless:
        hour, month = (dollars(3600 * hours * price.dollars) for hours in (1, _HOURS_IN_A_MONTH))
        is_warm = variant["ServerlessConfig"].get("ProvisionedConcurrency")
        idle = "Provisioned concurrency costs more" if is_warm else "Nothing while idle"
        return f"{hour} for an hour of requests, {month} for a month of them. {idle}"
    counts = sorted({fewest, most})
    hour, month = (" to ".join(dollars(n * hours * price.dollars) for n in counts) for hours in (1, _HOURS_IN_A_MONTH))
    return f"{hour} an hour, {month} a month, for {' to '.join(map(str, counts))} x {variant['InstanceType']} on demand"


def unreadable(error: CallError) -> str:
    return f"not known, as AWS's price list could not be read. {error}"


def dollars(amount: float) -> str:
    return f"${amount:,.{0 if amount >= 100 or not amount else 2 if amount >= 1 else 3}f}"


def _usage_of(product: Fields) -> str:
    return product["product"].get("attributes", {}).get("usagetype", "")


def _prices_in(product: Fields) -> list[float]:
    terms = product.get("terms", {}).get("OnDemand", {}).values()
    amounts = (one["pricePerUnit"].get("USD", 0) for term in terms for one in term["priceDimensions"].values())
    return [price for price in map(float, amounts) if price]  # the free tier has rows of its own
