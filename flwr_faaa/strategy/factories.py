"""From the settings, or a user's object, to the strategy of a run."""

import inspect
from typing import Any, cast

from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import Strategy

from flwr_faaa.aggregation.periods import Arrays
from flwr_faaa.config.plugins import load_plugin, parse_plugin_options
from flwr_faaa.errors import FaaaError, InputError
from flwr_faaa.strategy.base import PeriodAware, iter_layers
from flwr_faaa.strategy.euclidean import EuclideanAdapter
from flwr_faaa.strategy.managed import AttributeSnapshot, ManagedStrategy
from flwr_faaa.strategy.message_api import FAAA
from flwr_faaa.strategy.momentum import ServerAdam, ServerMomentum, ServerOptimizer
from flwr_faaa.strategy.options import FAAA_KEYS, StrategyOptions
from flwr_faaa.strategy.rules import RULES

_ADAPTIVE_OPTIMIZERS = (ServerAdam, flower.FedAdam, flower.FedYogi, flower.FedAdagrad)
_STRATEGY_METHODS = sorted(Strategy.__abstractmethods__)


def create_strategy(
    options: StrategyOptions,
    *,
    periods: Arrays,
    num_rounds: int,
    strategy: Strategy | None = None,
    seed: int = 0,
    server_adam: tuple[float, float] | None = None,
) -> ManagedStrategy:
    """Create the strategy of one run.

    Args:
        options: The strategy's settings.
        periods: The period of each parameter, by array name; `inf` marks a linear parameter.
        num_rounds: The number of training rounds.
        strategy: A user's object, which replaces `options.rule`.
        seed: Seeds the strategy's own sampling of nodes, if it does any.
        server_adam: The learning rate and final rate of `optimizer=server-adam`, if it is used.
            A strategy that is itself an adaptive optimizer takes its place.

    Raises:
        InputError: If the plugin cannot be imported or created, or is not a strategy.
    """
    if strategy is not None:
        keys = [key for key in options.get_non_default_keys() if not key.startswith("server-")]
        if keys:
            raise InputError(f"{', '.join(keys)} cannot be used together with strategy=.")
        _check_strategy(strategy, "strategy=")
    rule = RULES.get(options.rule) if strategy is None else None
    if strategy is None:
        strategy = _instantiate_rule(options, periods, num_rounds)
    layers = list(iter_layers(strategy))
    snapshots = [] if rule else [AttributeSnapshot(layer, layers) for layer in layers]

    aware_layers = [layer for layer in layers if isinstance(layer, PeriodAware)]
    for layer in aware_layers:
        layer.set_model_periods(periods)
    if all(isinstance(layer, ServerOptimizer) for layer in aware_layers):
        strategy = EuclideanAdapter(strategy, periods, unwrap=rule is None or rule.unwrap)
    momentum = 0.0 if rule and rule.has_momentum else options.server_momentum
    if momentum or options.server_final_rate != 1:
        strategy = ServerMomentum(
            strategy, momentum, options.server_final_rate, num_rounds, periods
        )
    if server_adam and not any(isinstance(layer, _ADAPTIVE_OPTIMIZERS) for layer in layers):
        strategy = ServerAdam(strategy, *server_adam, num_rounds, periods)
    return ManagedStrategy(strategy, seed, rule.required_metrics if rule else (), snapshots)


def _instantiate_rule(options: StrategyOptions, periods: Arrays, num_rounds: int) -> Strategy:
    keywords = parse_plugin_options(options.rule_options)
    description = f"rule = {options.rule!r}"
    try:
        if options.rule in RULES:
            return _create_builtin(options, {k.replace("-", "_"): v for k, v in keywords.items()})
        plugin: Any = load_plugin("rule", options.rule)
        if inspect.isclass(plugin):
            _check_methods(plugin, description)
            return cast(Strategy, plugin(**keywords))
        if callable(plugin):
            plugin = plugin(periods=periods, num_rounds=num_rounds, options=keywords)
        elif keywords:
            raise InputError(f"{description} names an object, which cannot take rule-options.")
    except FaaaError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{description} cannot be created with rule-options = "
            f"{options.rule_options or '{}'}: {str(error).rstrip('.')}."
        ) from error
    _check_strategy(plugin, description)
    return plugin


def _create_builtin(options: StrategyOptions, keywords: dict[str, Any]) -> Strategy:
    rule = RULES[options.rule]
    if rule.flower_class:
        strategy_class = getattr(flower, rule.flower_class)
        _check_numeric_keywords(strategy_class, keywords)
        return strategy_class(**{**rule.keywords, **keywords})
    if unknown := keywords.keys() - {"reducer", "stateful"}:
        raise ValueError(f"its options are reducer and stateful, not {', '.join(sorted(unknown))}")
    inactive = options.get_inactive_keys()
    given = {key: getattr(options, key) for key in FAAA_KEYS if key not in inactive}
    settings = {key: value for key, value in given.items() if value is not None}
    strategy = FAAA(**{**rule.keywords, **settings, **keywords})
    strategy.aggregator.is_managed = True
    return strategy


def _check_numeric_keywords(strategy_class: type, keywords: dict[str, Any]) -> None:
    """Flower checks few of its arguments, and would fail only after a round of training."""
    parameters = inspect.signature(strategy_class).parameters
    defaults = {
        name: p.default for name, p in parameters.items() if type(p.default) in (int, float)
    }
    for name, value in keywords.items():
        if name not in defaults:
            raise ValueError(f"its options are {', '.join(defaults)}, not {name}")
        if type(value) not in (int, type(defaults[name])) or value < 0:
            kind = "an integer" if type(defaults[name]) is int else "a number"
            raise ValueError(f"{name} must be {kind} of at least 0, not {value!r}")


def _check_strategy(candidate: object, description: str) -> None:
    if inspect.isclass(candidate):
        raise InputError(f"{description} must be an instance: write {candidate.__name__}().")
    _check_methods(type(candidate), description)


def _check_methods(strategy_class: type, description: str) -> None:
    abstract = getattr(strategy_class, "__abstractmethods__", ())
    missing = [m for m in _STRATEGY_METHODS if m in abstract or not hasattr(strategy_class, m)]
    if missing:
        raise InputError(
            f"{description} is not a flwr.serverapp.strategy.Strategy: "
            f"{strategy_class.__name__} lacks {', '.join(missing)}."
        )
