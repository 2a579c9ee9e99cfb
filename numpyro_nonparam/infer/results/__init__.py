# SPDX-License-Identifier: Apache-2.0
"""What a posterior needs of its model: to score new rows, draw, save and load."""
