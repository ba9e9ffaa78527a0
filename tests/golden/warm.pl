# warm
