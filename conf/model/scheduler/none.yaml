# @package model
scheduler: null
