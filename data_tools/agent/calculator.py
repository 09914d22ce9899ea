"""--tools calculator. It parses arithmetic and works it out in fractions; nothing is run as code."""

import ast
import operator
from decimal import Decimal
from fractions import Fraction
from typing import Any

LONGEST = 500  # characters of an expression
MOST_BITS = 4096  # of any number on the way
_SIGNS: dict[type, Any] = {ast.UAdd: operator.pos, ast.USub: operator.neg}
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}


def _bits(number: Fraction) -> int:
    return max(number.numerator.bit_length(), number.denominator.bit_length())


def _value(node: ast.expr) -> Fraction:
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return Fraction(str(node.value))
    if isinstance(node, ast.UnaryOp) and type(node.op) in _SIGNS:
        return Fraction(_SIGNS[type(node.op)](_value(node.operand)))
    if not isinstance(node, ast.BinOp) or type(node.op) not in _OPERATORS:
        raise ValueError("only numbers, + - * / // % ** and brackets are allowed")
    left, right = _value(node.left), _value(node.right)
    bits = _bits(left) * abs(right) if isinstance(node.op, ast.Pow) else _bits(left) + _bits(right)
    if bits > MOST_BITS:
        raise ValueError("the result is too large")
    result = _OPERATORS[type(node.op)](left, right)
    if isinstance(result, complex):
        raise ValueError("the result is not a real number")
    return Fraction(result)


def calculator(expression: str) -> str:
    """Works out arithmetic.

    Args:
        expression: Such as (12 + 3) * 4
    """
    text = str(expression).strip().replace("^", "**")
    if len(text) > LONGEST:
        raise ValueError(f"the expression is longer than {LONGEST} characters")
    try:
        result = _value(ast.parse(text, mode="eval").body)
    except SyntaxError:
        raise ValueError("this is not an arithmetic expression") from None
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    if result.denominator == 1:
        return str(result.numerator)
    return format(Decimal(result.numerator) / result.denominator, ".15g")
